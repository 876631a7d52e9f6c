"""How worker processes come to exist. The only package that imports Ray."""
