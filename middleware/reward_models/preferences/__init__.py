"""A reward that is learned from a teacher's choices between pairs of segments."""
