- id: vipline
  name: Services keep working
  language: python
  entry: vipline diff -R --from git:HEAD --staged --fail-on breakage
  args: [-f, .]
  pass_filenames: false
  always_run: true
