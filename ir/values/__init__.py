"""Arrays, literals, tensors, strings and resources, and the memory that holds them."""
