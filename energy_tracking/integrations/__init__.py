"""The ways in. Each turns a framework's hooks into the beginnings and ends of calls."""
