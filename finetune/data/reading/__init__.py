"""From files and objects to rows that know where they came from. Everything streams."""
