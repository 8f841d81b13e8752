//! Which remotes are the user's, where the box can change git's config.

use super::{AGENTS, BASIC, HTTPS, PASSWORD, Remote, SSH};

const NOT_THE_USERS: &str = "is not a remote that the user has set";

#[test]
fn a_remote_that_the_box_added_gets_no_credential_until_it_is_allowed() {
    for url in [HTTPS, SSH] {
        let remote = Remote::new(url);
        let test_box = &remote.test_box;
        let charts = url.replace("tides", "charts");
        let fetch = "GIT_TERMINAL_PROMPT=0 git fetch -q charts";
        // The real ssh, which the box then runs, must stay on this machine.
        let flags = ["--allow-host=git.test", "--map-host=work=127.0.0.1:1"];
        remote
            .run(&flags, &format!("git remote add charts {charts} && {fetch}"))
            .exits(128)
            .says(NOT_THE_USERS);
        assert!(test_box.read("project/.git/config").contains(&charts));

        test_box.outside("mv ../project ../renamed").ok();
        let all_flags = [remote.flags.as_slice(), &flags.map(String::from)].concat();
        let mut running = test_box.start_in("renamed", &all_flags);
        let grant = |verb| {
            let mut command = test_box.in_folder("renamed", &[verb, "--remote", &charts]);
            assert!(command.output().unwrap().status.success());
        };
        assert!(running.ask(fetch).contains(&format!("`bulkhead allow --remote {charts}`")));
        assert!(remote.web.header("authorization").iter().all(|it| !it.contains(BASIC)));
        grant("allow");
        assert_eq!(running.ask(fetch), "[0]");
        grant("revoke");
        assert!(running.ask(fetch).contains(NOT_THE_USERS));
        assert_eq!(running.ask("git fetch -q origin"), "[0]");
    }
}

#[test]
fn a_submodule_is_the_users_if_the_user_has_committed_it() {
    let remote = Remote::new(HTTPS);
    let add = r#"add() { git config -f .gitmodules submodule.$1.path $1; git config -f .gitmodules submodule.$1.url ../$1.git
        git update-index --add --cacheinfo 160000,$(git rev-parse origin/main),$1; git add .gitmodules; git commit -qm $1; }
        export GIT_TERMINAL_PROMPT=0"#;
    remote
        .test_box
        .outside(&format!("{add}; add charts; cp -r ../servers/charts.git ../servers/private.git"))
        .ok();
    let work = "git submodule -q update --init && git -C charts push -q origin HEAD:refs/heads/agent/chart";
    remote.run(&[AGENTS], &format!("{add}; {work} && add private")).ok();
    remote.on_server("git -C ../charts.git rev-parse agent/chart");
    let update = format!("{add}; git submodule update --init private");
    remote.run(&["--allow-host=git.test"], &update).exits(1).says(NOT_THE_USERS);
    assert!(!remote.test_box.has("project/private/README.md"));
}

#[test]
fn a_password_in_a_url_and_the_users_rewrites_work_and_stay_outside() {
    let remote = Remote::new(HTTPS);
    let with_password = format!("https://tester:{PASSWORD}@git.test/");
    let set_up = format!(
        "rm ../.git-credentials; git remote set-url origin {with_password}tides.git
         git config --global url.{with_password}.insteadOf sea:; git remote add charts sea:charts.git"
    );
    remote.test_box.outside(&set_up).ok();
    let work = "git fetch -q charts && git push -q origin main:agent/new && git config -l && git remote -v";
    remote.run(&[AGENTS], work).ok();
    assert!(remote.refs().contains("agent/new"));
}

#[test]
fn a_submodule_is_not_the_users_if_the_box_has_pushed_it_or_it_names_another_ssh_server() {
    let remote = Remote::new(SSH);
    let test_box = &remote.test_box;
    let modules = |url: &str| {
        format!(
            "git config -f .gitmodules submodule.a.url {url}; git add .gitmodules; git commit -qm Add"
        )
    };
    let plant = format!(
        "git clone -q {SSH} ~/copy && cd ~/copy && {} && git push -q origin HEAD:agent/a",
        modules("work:charts.git")
    );
    remote.run(&[AGENTS], &plant).ok();
    test_box.outside("git fetch -q ../servers/tides.git agent/a:refs/remotes/origin/agent/a").ok();
    remote.run(&[], "git show origin/agent/a:.gitmodules >.gitmodules").ok();
    // The real ssh, which the box then runs, must stay on this machine.
    remote
        .run(&["--map-host=work=127.0.0.1:1"], "git ls-remote work:charts.git")
        .exits(128)
        .says(NOT_THE_USERS);

    test_box.outside(&modules("ssh://git@ssh.test/charts.git")).ok();
    remote.run(&[], "git ls-remote ssh://git@ssh.test/charts.git").exits(128).says(NOT_THE_USERS);
}

#[test]
fn the_projects_ssh_command_only_picks_a_key_and_an_alias_keeps_its_capitals() {
    let remote = Remote::new(SSH);
    let test_box = &remote.test_box;
    test_box.outside("sed -i 's/^Host work/Host Work/' ~/.ssh/config; git remote set-url origin Work:tides.git").ok();
    test_box.outside(r#"git config core.sshCommand 'touch "$HOME/ran"; ssh'"#).ok();
    remote
        .run(&[], "git fetch")
        .says("core.sshcommand in the project's git config is not used")
        .ok();
    assert!(!test_box.has("ran"));
    test_box
        .outside(
            "ssh-keygen -q -N '' -f ~/.ssh/other; git config core.sshCommand 'ssh -i ~/.ssh/other'",
        )
        .ok();
    remote.run(&[], "git fetch").exits(128).says("Permission denied").never_shows("is not used");
    test_box.outside("ssh-add -L >~/.ssh/mine.pub; git config core.sshCommand 'ssh -i ~/.ssh/mine.pub -o IdentitiesOnly=yes'").ok();
    remote.run(&[], "git fetch").ok();
}
