"""From a scenario file to an Avalanche benchmark."""
