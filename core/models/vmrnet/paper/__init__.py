"""The paper's network and recipe, and what version 1 added to them."""
