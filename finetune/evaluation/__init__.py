"""Loss and generated answers on held-out samples."""
