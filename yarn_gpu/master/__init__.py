"""The master: gets a gang's containers, starts its ranks together and reports the outcome."""
