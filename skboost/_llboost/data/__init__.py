"""The rows as the user gives them: their roles, targets, rounds and groups."""
