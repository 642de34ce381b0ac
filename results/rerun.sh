#!/usr/bin/env bash
# Reruns the study and the papers' tables into runs/, and rewrites results/. Rerun it to resume.
#
#   results/rerun.sh DATA            all jobs; with AT_ONCE=8, eight in parallel
#   results/rerun.sh DATA JOB...     only these jobs, from the case statement below
#
# DATA contains the annotation files named below, each next to its images.
set -euo pipefail
data=$(realpath "${1:?usage: results/rerun.sh DATA [JOB...]}") && shift
cd "$(dirname "$0")/.."

if (($# == 0)); then
    printf '%s\n' seed{1,2,3} smolvlm att2in m2 show_attend_tell flickr experts \
        attention-{soft,hard,small,pretrained} coco-{att2in,small,pretrained} |
        xargs -n1 -P"${AT_ONCE:-1}" results/rerun.sh "$data"
    exec results/rerun.sh "$data" attention self_critical coco report
fi

flickr_flags=(--config.data.annotations="$data/flickr8k224/Flickr8k.token.txt")
coco_flags=(--config.data.annotations="$data/coco10k/karpathy.json"
    --config.sweep.objects="$data/coco10k/objects.json"
    --config.sweep.synonyms="$data/coco10k/synonyms.txt")
coco_table_flags=("${coco_flags[@]}" --config.sweep.metrics=chair --puret="$data/coco10k/puret_test.json")
coco_flags+=(--config.sweep.metrics=meteor,chair,image_text)
three_stage_flags=(--config=study --config.{regularised,mrt,dpo}.epochs=0 --nocontrols)
rank_flags=(--config.rank.{epochs=3,samples=8,learning_rate=8e-4} --nocontrols)

run_study() { # Arguments: the run's directory in results/study, then its flags.
    rm -rf "results/study/$1" # a study refuses to overwrite the results of different weights
    python study.py --workdir="runs/study/$job" --results="results/study/${1%/*}" --others= \
        --seeds="${1##*seed}" "${@:2}"
}
make_full_table() { # Replaces the table's single-system versions.
    python paper.py "$@" --out="results/papers/$1"
    rm -rf "results/papers/$1"-*
}
make_system_table() { python paper.py "$@" --systems="${job#*-}" --out="results/papers/$job"; }

for job; do
    case $job in
    seed1) run_study coco10k/transformer-seed1 "${coco_flags[@]}" --config=study ;;
    seed[23]) run_study "coco10k/transformer-$job" "${coco_flags[@]}" --config=study --nocontrols ;;
    m2) run_study coco10k/m2-seed1 "${coco_flags[@]}" "${three_stage_flags[@]}" --config.model.kind=m2 ;;
    att2in) run_study coco10k/att2in-seed1 "${coco_flags[@]}" "${rank_flags[@]}" --config=small_att2in ;;
    show_attend_tell)
        run_study coco10k/show_attend_tell-seed1 "${coco_flags[@]}" "${rank_flags[@]}" \
            --config=flickr8k_show_attend_tell --config.xe.select_by=cider \
            --config.scst.epochs=6 --config.scst.learning_rate=8e-4 ;;
    smolvlm)
        run_study coco10k/pretrained-seed1 "${coco_flags[@]}" --config=study_pretrained \
            --nocontrols --noexact --config.sweep.beam_sizes=1,2,3,5,10 ;;
    flickr)
        run_study flickr8k/transformer-seed1 "${flickr_flags[@]}" "${three_stage_flags[@]}" \
            --config.sweep.metrics=meteor,image_text ;;
    attention-*) make_system_table attention "${flickr_flags[@]}" ;;
    coco-*) make_system_table coco "${coco_table_flags[@]}" ;;
    attention) make_full_table attention "${flickr_flags[@]}" ;;
    self_critical) make_full_table self_critical "${coco_table_flags[@]:0:4}" ;;
    coco) make_full_table coco "${coco_table_flags[@]}" ;;
    experts) make_full_table experts "${flickr_flags[@]}" --ratings="$data/flickr8k/ExpertAnnotations.txt" ;;
    report) python eval.py report results/study --out=results/report ;;
    *) echo "Unknown job: $job." >&2 && exit 1 ;;
    esac
done
