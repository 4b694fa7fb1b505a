"""The store of packed weights, what it can hold, and the ways in which it is filled."""
