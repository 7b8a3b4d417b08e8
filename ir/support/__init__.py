"""What all code leans on: errors and source lines, files, and two small context managers."""
