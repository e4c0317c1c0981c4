//! The same files and requests for Weir and for Mosquitto, which must agree.

use std::process::Command;

use crate::mosquitto::{Mosquitto, dial};
use crate::support::*;

fn pick<'a>(random: &mut fastrand::Rng, items: &[&'a str]) -> &'a str {
    items[random.usize(..items.len())]
}

fn path(random: &mut fastrand::Rng, levels: &[&str], tail: &[&str]) -> String {
    let levels: Vec<&str> = (0..random.usize(..3)).map(|_| pick(random, levels)).collect();
    [&levels[..], &[pick(random, tail)]].concat().join("/")
}

fn random_acl(random: &mut fastrand::Rng) -> String {
    let line = |_| {
        let access = pick(random, &["read ", "write ", "readwrite ", "readwrite ", "deny ", ""]);
        match random.usize(..7) {
            0 => format!("user {}\n", pick(random, &["a", "b", "b c", "a+"])),
            1..4 => {
                format!("topic {access}{}\n", path(random, &["a", "b", "$x", "+", "+", ""], &["a", "b", "+", "#", "#"]))
            }
            _ => format!(
                "pattern {access}{}\n",
                path(random, &["a", "%u", "%c", "x%c", "+"], &["%u", "%c", "+", "#", "#"])
            ),
        }
    };
    (0..14).map(line).collect()
}

/// Each acknowledgement's verdict, and what each client got live and from the retained messages.
fn transcript(port: u16, random: &mut fastrand::Rng) -> Vec<String> {
    let people =
        [("a", None), ("b", Some("a")), ("a/b", Some("b")), ("c", Some("b c")), ("+", Some("a")), ("d", Some("a+"))];
    let mut clients = people.map(|(id, username)| dial(port, 5).greeted(&Hello { username, ..hello(id, 5) }));
    let mut said = Vec::new();
    let subscribe =
        |client: &mut Client, options: u8| client.send(&subscribe_packet(5, &[], &[("#", options), ("$x/#", options)]));
    // A ping is answered after all that the client is owed.
    let collect = |client: &mut Client, said: &mut Vec<String>| {
        client.send(&[0xc0, 0]);
        let packets = std::iter::repeat_with(|| client.packet().unwrap()).take_while(|(first, _)| *first != 0xd0);
        let mut heard: Vec<String> = packets
            .map(|(first, body)| match first {
                PUBACK => format!("refused: {}", body.get(2) == Some(&0x87)),
                0x90 => format!("granted: {:?}", &body[3..]),
                _ => format!("{:?}", Message::decode(first, &body, 5)),
            })
            .collect();
        heard.sort();
        said.push(heard.join("; "));
    };
    clients.iter_mut().for_each(|client| subscribe(client, 0));
    clients.iter_mut().for_each(|client| collect(client, &mut said));
    for _ in 0..60 {
        let (at, topic) =
            (random.usize(..clients.len()), path(random, &["a", "b", "xa", "$x", "b c", ""], &["a", "b", "c"]));
        said.push(format!("{:?} publishes to {topic}", people[at]));
        clients[at].post(&message(&topic, "x", 1).retained());
        collect(&mut clients[at], &mut said);
        clients.iter_mut().for_each(|client| collect(client, &mut said));
    }
    for client in &mut clients {
        subscribe(client, 0);
        collect(client, &mut said);
    }
    said
}

#[test]
fn random_acls_decide_as_mosquittos_do() {
    let (mut granted, mut delivered) = (0, 0);
    for seed in 0..std::env::var("WEIR_ACL_SEEDS").map_or(40, |count| count.parse().unwrap()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let acl = random_acl(&mut random);
        let weir = Weir::with_files("acl_file {dir}/acl\nshards 1", &[("acl", &acl)]);
        let folder = weir.folder.path();
        let mosquitto = Mosquitto::start(folder, &format!("allow_anonymous true\nacl_file {}/acl", folder.display()));
        let [ours, theirs] = [weir.port, mosquitto.1].map(|port| transcript(port, &mut random.clone()));
        if let Some(at) = ours.iter().zip(&theirs).position(|(ours, theirs)| ours != theirs) {
            panic!("seed {seed}:\n{acl}\n{:#?}\nMosquitto: {}", &ours[at.saturating_sub(7)..=at], theirs[at]);
        }
        granted += ours.iter().filter(|line| line.contains("refused: false")).count();
        delivered += ours.iter().filter(|line| line.contains("topic: ")).count();
    }
    assert!(granted > 300 && delivered > 300, "{granted} and {delivered} are too few to show anything");
}

#[test]
fn each_reads_the_password_files_that_the_others_tool_writes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pw");
    let users = ["sha512", "sha512-pbkdf2"].map(|form| [format!("ours-{form}"), format!("theirs-{form}"), form.into()]);
    std::fs::write(
        &path,
        users.iter().map(|[ours, _, form]| password_line(&["-H", form], ours, "pä ss")).collect::<String>(),
    )
    .unwrap();
    for [_, theirs, form] in &users {
        let added =
            Command::new("mosquitto_passwd").args(["-H", form, "-b"]).arg(&path).args([theirs, "pä ss"]).status();
        assert!(added.unwrap().success());
    }
    let config = format!("password_file {}", path.display());
    let (weir, mosquitto) = (Weir::start(&config), Mosquitto::start(folder.path(), &config));
    for (port, name) in [weir.port, mosquitto.1]
        .into_iter()
        .flat_map(|port| users.iter().flat_map(|user| &user[..2]).map(move |name| (port, name)))
    {
        let name = name.clone().leak();
        dial(port, 4).greeted(&hello("a", 4).login(name, "pä ss"));
        let mut wrong = dial(port, 4);
        wrong.send(&hello("a", 4).login(name, "pass").encode());
        wrong.expect(&[0x20, 2, 0, 5]);
    }
}
