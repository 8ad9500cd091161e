"""The child's eyes: phases, who owns each byte, and the fast-forward. One adapter for each framework."""
