"""The frontend for Grain's data sets and DataLoader: `graph` reads their stages, and `loader` reads them."""
