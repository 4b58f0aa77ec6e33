"""The ways to run the tile IR. A back end imports neither the front end nor another back end."""
