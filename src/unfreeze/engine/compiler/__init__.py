"""From a program to loop nests and a memory plan, for any back end."""
