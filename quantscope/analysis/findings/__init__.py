"""Names the cause of a scheme's loss: statistics point to suspects, and a trial of each one's fix confirms it."""
