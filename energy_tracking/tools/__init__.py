"""Tools over stored runs and over the core, which never imports them."""
