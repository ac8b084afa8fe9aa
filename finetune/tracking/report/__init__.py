"""report.html: one run or several on a page that needs no other file, no network and no script."""
