name: vipline
description: Says what a pull request does to Services, and fails if it breaks traffic
inputs:
  path: {description: The folder of the manifests, default: .}
  flags: {description: "More flags of `vipline diff`, such as --exclude=drafts", default: ""}
runs:
  using: composite
  steps:
    - shell: bash
      env: {FOLDER: "${{ inputs.path }}", FLAGS: "${{ inputs.flags }}"}
      # pull_request_target would build a stranger's files in a job that has the repository's secrets.
      run: |
        [[ $GITHUB_EVENT_NAME == pull_request ]] || { echo "This action runs only on pull_request" >&2; exit 2; }
        set -o noglob
        python3 -I -m venv "$RUNNER_TEMP/vipline"
        "$RUNNER_TEMP/vipline/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
        "$RUNNER_TEMP/vipline/bin/vipline" diff -R --from "git:origin/$GITHUB_BASE_REF" -f "$FOLDER" \
          --fail-on breakage -o markdown $FLAGS >>"$GITHUB_STEP_SUMMARY"
