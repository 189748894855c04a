"""Tables and files for people, made from plain results."""
