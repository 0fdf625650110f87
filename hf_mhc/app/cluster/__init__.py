"""Running a recipe on many devices and machines, and estimating what it needs of them."""
