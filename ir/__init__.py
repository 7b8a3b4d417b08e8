"""What a program is: types, shapes, ops, graphs, their meaning and their text. Internal."""
