"""One file to one DataFrame, in each format. The index numbers the rows from 1, and no cell is reinterpreted."""
