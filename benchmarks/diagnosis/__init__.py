"""Does the diagnosis name the cause? Real small trainings, each with one mistake or none, and a score.

`knobs` lists what can be changed in a training, and `cases` sets the knobs for each mistake and each healthy oddity.
`training` runs a family of models from `supervised`, `control` or `adversarial`, and keeps what each step logged.
`folders` passes that through a tracker, and `scoring` holds the diagnosis of each folder against the case's label.
"""
