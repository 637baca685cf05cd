"""Lets one kernel serve a step whose sizes or numbers change from call to call.

The step is lowered at its exact sizes. `patterns` compares that scan with the step's earlier ones, and puts a
symbol wherever they differ. `masking` builds the pattern with room to spare along each changing axis, and
`padded` launches that. `family` decides when to do so and with how much room, and `history` when to give up.
"""
