"""How a query is answered, for each kind of entry."""
