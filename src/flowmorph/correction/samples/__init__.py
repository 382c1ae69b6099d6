"""Read, select and weight the rows that training and validation use."""
