"""Finding the config file, and turning its `[lint]` table into settings."""
