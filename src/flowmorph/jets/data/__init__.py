"""The jet container, jet kinematics, and the readers of jet files."""
