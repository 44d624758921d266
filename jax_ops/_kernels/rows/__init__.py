"""Row programs: reading, scheduling and maths, with no back end's details."""
