"""The beam-width study: do larger beams help only after sequence-level training?

`pipeline` trains each run, `runner` runs the sweeps that `experiments` defines, and `publish`
exports the scores. `findings` builds the report from the tables in `objectives`, `exact_search`,
`controls` and `claims`.
"""
