"""Network parts that know nothing about robots."""
