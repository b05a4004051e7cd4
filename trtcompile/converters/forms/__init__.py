"""Alternative networks for one op, among which `Choices` selects."""
