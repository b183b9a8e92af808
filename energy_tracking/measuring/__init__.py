"""The parts that the session wires together: boards, idles, meters, measurements and runs."""
