/// Declares tests that each break one rule, and lists the rules in `BROKEN`. A test's body gives
/// back the [`Rig`](crate::rig::Rig) whose card must have recorded that rule and no other.
macro_rules! breaches {
    ($($rule:ident: fn $name:ident() $body:block)*) => {
        pub(crate) const BROKEN: &[bareverbs_sim::Rule] = &[$(bareverbs_sim::Rule::$rule),*];

        $(#[test]
        fn $name() {
            let rig: crate::rig::Rig = $body;
            rig.expect(bareverbs_sim::Rule::$rule);
        })*
    };
}
