"""`coordinator serve`: rounds over a broker."""
