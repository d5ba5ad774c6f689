"""Rate control: from what a round showed to how finely the next is sent."""
