"""The whole contract between the passes and the back ends: a target goes in, and a plan comes out."""
