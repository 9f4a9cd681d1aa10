#!/usr/bin/env bash
# Runs one command of the action, whose inputs are the GATE_ variables, and reports to the job.
set -euo pipefail
shopt -s nullglob
action=$(dirname "$0")
# shellcheck source=action/history.sh
source "$action/history.sh"

artifact="$GATE_NAME-$GATE_COMMAND-${GATE_SHARD/\//-of-}"
report="$RUNNER_TEMP/$artifact"
# An earlier step of this job may have left a result there.
rm -rf "$report"
mkdir -p "$report"
printf 'artifact=%s\nreport=%s\n' "$artifact" "$report" >>"$GITHUB_OUTPUT"

# Words, and no more: nothing in an input is run by the shell.
read -r -d '' -a arguments <<<"$GATE_ARGUMENTS" || true
read -r -d '' -a patterns <<<"$GATE_CANDIDATES" || true
needs_python=false
for pattern in "${patterns[@]}"; do
  mapfile -t files < <(compgen -G "$pattern" | sort)
  [ "${#files[@]}" -gt 0 ] || { echo "::error::No candidate matches $pattern"; exit 2; }
  for file in "${files[@]}"; do
    arguments+=(--candidate "$file")
    if grep -Eq '^\W*(python|triton|launcher|reference)\W*=' "$file"; then needs_python=true; fi
  done
done
if $needs_python && ! "$DSCONFORM_PYTHON" -I -c 'import dsconform.candidate' 2>/dev/null; then
  "$DSCONFORM_PYTHON" -m pip install --quiet "$action/../python"
fi

status=0
remark=""
case "$GATE_COMMAND" in
  check)
    # The JSON is there even if nothing could run, so the merged report can say why.
    dsconform check "${arguments[@]}" --shard "$GATE_SHARD" --report "$report" --json >"$report/result.json" || status=$?
    ;;
  report)
    parts=("$RUNNER_TEMP/$GATE_NAME-parts"/{,*/}result.json)
    found=()
    for part in "${parts[@]}"; do [ ! -e "$part" ] || found+=("$part"); done
    dsconform report "${found[@]:-no-shard-left-a-result.json}" -o "$report" || status=$?
    ;;
  bench)
    history="$RUNNER_TEMP/$artifact.jsonl"
    fetch_history "$history"
    known=$(wc -l <"$history")
    # A pull request names its target branch, and a merge queue the full ref.
    target=${GITHUB_BASE_REF:-${GATE_QUEUE_BASE:-}}
    target=${target#refs/heads/}
    if [ -z "$target" ]; then
      :
    elif ! base=$(merge_base "$target"); then
      remark="Speed was not compared: this commit has no merge base with $target."
    elif ! grep -q "\"commit\":\"$base\"" "$history"; then
      remark="Speed was not compared: the history has no run of the merge base, $base."
      remark+=" Run this job for a push of that commit, or rebase onto one that has a run."
    else
      arguments+=(--against "$base" --threshold "$GATE_THRESHOLD")
    fi
    if [ -n "$remark" ]; then
      echo "::error::$remark"
      status=2
    else
      dsconform bench "${arguments[@]}" --history "$history" -o "$report" || status=$?
    fi
    if [ "$GITHUB_EVENT_NAME" = push ] && [ "$(wc -l <"$history")" -gt "$known" ]; then
      tail -n 1 "$history" >"$history.new"
      push_history "$history.new"
    fi
    ;;
  *)
    echo "::error::There is no command $GATE_COMMAND; the commands are check, report and bench"
    exit 2
    ;;
esac

verdicts=(pass fail)
verdict=${verdicts[status]:-inconclusive}
echo "verdict=$verdict" | tee -a "$GITHUB_OUTPUT"
if [ ! -e "$report/report.md" ]; then
  echo "dsconform reached no verdict. ${remark:-The log of the job says why.}" >>"$GITHUB_STEP_SUMMARY"
else
  [ "$GATE_COMMAND" != check ] || cat "$report/report.md"
  # One shard is part of a result, which the `report` job sums up.
  [ "$GATE_SHARD" != 1/1 ] || cat "$report/report.md" >>"$GITHUB_STEP_SUMMARY"
fi
exit "$status"
