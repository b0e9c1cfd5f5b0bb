//! What a fit changed.

use warpweft::calibration::Calibration;
use warpweft_fit::score::{Choice, Score};
use warpweft_fit::table;
use warpweft_fit::timings::Timings;

/// Prints the constants that changed, and the scores of both tables.
pub fn print(gpu: &str, timings: &Timings, before: &Calibration, after: &Calibration) {
    for (old, new) in table::constants(before).into_iter().zip(table::constants(after)) {
        if new.value != old.value {
            println!(
                "{:48} {:>8} -> {:<8} {:+.0}%",
                old.name,
                old.value,
                new.value,
                100.0 * (new.value / old.value - 1.0)
            );
        }
    }
    println!("\n{gpu} ({})\n", timings.model.arch());
    println!(
        "| Layers | Table | Cases | Median error | 90th percentile | Mean regret | Worst regret | Untimed choices |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for (layers, is_held_out) in [("Fitted", false), ("Held out", true)] {
        for (name, table) in [("before", before), ("after", after)] {
            if let Some(Score { cases, errors, regrets, untimed_choices, .. }) = Score::new(timings, table, is_held_out)
            {
                let percents = [errors, regrets].concat().into_iter().map(|share| format!("{:.1}%", 100.0 * share));
                let percents = percents.collect::<Vec<_>>().join(" | ");
                println!("| {layers} | {name} | {cases} | {percents} | {untimed_choices} |");
            }
        }
    }
}

/// Prints so `many` of the fitted cases with the most regret. They show the terms that the models lack.
pub fn print_worst(timings: &Timings, table: &Calibration, many: usize) {
    for Choice { case, candidates } in
        Score::new(timings, table, false).into_iter().flat_map(|it| it.choices).take(many)
    {
        println!("\n{case}");
        for (role, (id, estimate_us, us)) in ["chosen", "fastest"].into_iter().zip(candidates) {
            let estimate = estimate_us.map_or("not offered".into(), |us| format!("estimated {us:.1}"));
            println!("  {role}: {us:.1} µs, {estimate}: {id}");
        }
    }
}
