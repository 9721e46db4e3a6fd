"""How our ops are spelled in ND4J. A composite with no rule, or whose rule gives None, becomes its body."""
