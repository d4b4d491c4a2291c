"""Networks, and the action distributions that their outputs describe."""
