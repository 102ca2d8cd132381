"""Markers that Ostro puts through a chat template, to find places in its text.

They are digits, which no filter changes, and no end of one is the beginning of another.
"""

MARK = "9302718465012837465521"
LITERAL = MARK + "0"  # before a special token that a message spells
OPEN = MARK + "1"  # these two enclose targets
CLOSE = MARK + "2"
SENTINEL = MARK + "3"  # stands for a message's content
ALIAS = MARK + "4"  # begins the name under which a control token is tokenized
