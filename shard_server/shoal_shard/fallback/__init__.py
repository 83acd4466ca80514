"""Any model that transformers knows: its own modules, with our linears, experts and paged attention inside them."""
