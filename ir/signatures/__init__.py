"""What an op takes and gives: spec strings, the values of attributes, and the binding of a call to them."""
