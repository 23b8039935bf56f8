name: vipline
description: Says what a pull request does to Services, and fails if it breaks traffic
inputs:
  path: {description: The directory of the manifests, default: .}
  flags: {description: "More flags of `vipline diff`, such as --exclude=drafts", default: ""}
runs:
  using: composite
  steps:
    - shell: bash
      env: {MANIFESTS: "${{ inputs.path }}", FLAGS: "${{ inputs.flags }}"}
      # pull_request_target would build untrusted files in a job that has the repository's secrets.
      # Python runs with -I, so that it imports no module of the checkout.
      run: |
        case $GITHUB_EVENT_NAME in
          pull_request) base=origin/$GITHUB_BASE_REF ;;
          merge_group) base=$(python3 -I -c 'import json, sys; print(json.load(sys.stdin.buffer)["merge_group"]["base_sha"])' <"$GITHUB_EVENT_PATH") ;;
          *) echo "This action runs only on pull_request and merge_group" | tee -a "$GITHUB_STEP_SUMMARY" >&2; exit 2 ;;
        esac
        set -o noglob
        python3 -I -m venv "$RUNNER_TEMP/vipline"
        "$RUNNER_TEMP/vipline/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
        "$RUNNER_TEMP/vipline/bin/vipline" diff -R --from "git:$base" -f "$MANIFESTS" \
          --fail-on breakage -o markdown $FLAGS >>"$GITHUB_STEP_SUMMARY"
