"""What each ND4J kernel means in our ops, one module for each family. `table.lookup` imports them all."""
