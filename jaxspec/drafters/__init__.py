"""The drafters, one method a file. What several of them use is in `shared`."""
