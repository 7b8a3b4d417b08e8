"""From a program on whole arrays, with shardings written on some of them, to a model of one device's program."""
