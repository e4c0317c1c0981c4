//! Where in topic order a filter's next match can be. It lets a replay pass whole branches, as it would in a tree.

use weir_codec::{TopicFilter, TopicName};

/// A name above `topic`, such that the filter matches nothing between the two. `None` if it matches nothing above.
pub fn next_possible(filter: TopicFilter<'_>, topic: TopicName<'_>) -> Option<Vec<u8>> {
    if topic.is_reserved() && !filter.as_bytes().starts_with(b"$") {
        return Some(vec![b'$' + 1]);
    }
    let (name, mut wanted, mut start) = (topic.as_bytes(), filter.levels(), 0);
    for level in topic.levels() {
        let parent = &name[..start];
        match wanted.next() {
            Some(b"#") => break,
            Some(wanted) if wanted == b"+" || wanted == level => start += level.len() + 1,
            // Some bytes sort before the slash, so other names can lie between a level and those below it.
            Some(wanted) => {
                let places = [[parent, wanted].concat(), [parent, wanted, b"/"].concat()];
                return places.into_iter().find(|place| name < &place[..]).or_else(|| past_branch(parent));
            }
            None => return past_branch(parent),
        }
    }
    Some([name, &[0]].concat())
}

/// `parent` ends in a slash, or is empty for the root.
fn past_branch(parent: &[u8]) -> Option<Vec<u8>> {
    parent.strip_suffix(b"/").map(|stem| [stem, &[b'/' + 1]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(random: &mut fastrand::Rng, levels: &[&str]) -> String {
        let name: Vec<&str> = (0..random.usize(1..5)).map(|_| levels[random.usize(..levels.len())]).collect();
        name.join("/")
    }

    #[test]
    fn it_goes_forward_and_passes_no_match() {
        const LEVELS: [&str; 10] = ["", "a", "a!", "a0", "ab", "$", "%", "+", "+", "#"];
        let (mut random, mut passed) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..300 {
            let filter = name(&mut random, &LEVELS);
            let Ok(filter) = TopicFilter::parse(filter.as_bytes()) else { continue };
            let mut names: Vec<String> = (0..300).map(|_| name(&mut random, &LEVELS[..7])).collect();
            names.sort();
            names.dedup();
            let topics: Vec<_> = names.iter().filter_map(|name| TopicName::parse(name.as_bytes()).ok()).collect();
            for (at, topic) in topics.iter().enumerate() {
                let next = next_possible(filter, *topic);
                let is_passed = |it: &&TopicName<'_>| next.as_ref().is_none_or(|next| it.as_bytes() < &next[..]);
                assert!(is_passed(&topic));
                for other in topics[at + 1..].iter().take_while(is_passed) {
                    assert!(!filter.matches(*other), "{filter:?} passes {other:?} from {topic:?}");
                    passed += 1;
                }
            }
        }
        assert!(passed > 100_000);
    }
}
