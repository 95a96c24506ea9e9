"""The recurrences and attention that models share."""
