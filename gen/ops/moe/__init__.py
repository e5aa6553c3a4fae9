"""The gated activation, and the whole layer of experts."""
