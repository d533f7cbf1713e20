"""What two models are fed: the inputs that the user gives, and those that are generated."""
